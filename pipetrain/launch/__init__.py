"""Starting and watching ranks. Importing this package does not import torch.

launcher (the user's process)    takes signals, and returns the result or raises the first cause
  fork_server                    imports torch once, and forks an agent for every launch
    agent                        runs torch's elastic launcher, with a watchdog beside it
      rank                       runs the task
"""

from pipetrain.launch.launcher import launch

__all__ = ["launch"]
