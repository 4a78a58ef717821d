"""`torch.compile(model, backend="tilewright")`. Only `registration` is imported before Dynamo asks for the backend."""
