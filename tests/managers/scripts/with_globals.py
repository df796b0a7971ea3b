from pathlib import Path

out_dir = "out"
dropout = 0.5
compile = True
exec(Path("configurator.py").read_text())
Path(out_dir, "ckpt.pt").touch()
print(f"step 0: train loss 9.0, val loss {dropout + compile:.4f}")
