"""The torch.distributed backend. Importing this registers it, where the entry point has been turned off."""

from mpicoll.torch_entry import register

register()
