"""A tiny BERT under Hugging Face's Trainer, with its parser of dataclasses."""

from dataclasses import dataclass

import torch
import transformers


@dataclass
class ModelArguments:
    width: int = 8
    tie: bool = True


@dataclass
class Arguments(transformers.TrainingArguments):
    eval_strategy: str = "epoch"
    save_strategy: str = "epoch"
    report_to: str = "none"
    use_cpu: bool = True


parser = transformers.HfArgumentParser((ModelArguments, Arguments))
own, arguments = parser.parse_args_into_dataclasses()
transformers.set_seed(arguments.seed)
tokens = torch.randint(10, (48, 4))
rows = [{"input_ids": each, "labels": int(each[0] > 4)} for each in tokens]
config = transformers.BertConfig(
    vocab_size=10,
    hidden_size=own.width,
    intermediate_size=own.width * (1 if own.tie else 2),
    num_hidden_layers=1,
    num_attention_heads=1,
)
model = transformers.BertForSequenceClassification(config)
trainer = transformers.Trainer(model, arguments, train_dataset=rows[:32], eval_dataset=rows[32:])
trainer.train()
