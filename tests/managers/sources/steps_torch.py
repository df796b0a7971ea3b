import torch


class Net:
    def __init__(self, hyperparameters):
        self.net = torch.nn.Linear(3, 1)
        self.adam = torch.optim.Adam(self.net.parameters())

    def __call__(self):
        self.adam.zero_grad()
        loss = self.net(torch.rand(3)).square().sum()
        loss.backward()
        self.adam.step()
        return {"val_loss": loss.detach()}

    def state_dict(self):
        return [self.net.state_dict(), self.adam.state_dict()]

    def load_state_dict(self, state):
        self.net.load_state_dict(state[0])
        self.adam.load_state_dict(state[1])
