"""Starting and watching ranks. Importing this package does not import torch.

launcher (the user's process)    takes signals, and returns the result or raises the first cause
  server                         imports torch once, and forks an agent for every launch
    agent                        starts this launcher's ranks, watches them, talks to the other agents
      ranks                      run the task
"""

from pipetrain.launch.launcher import launch

__all__ = ["launch"]
