"""From a model to a plan and programs. Start reading at compile.py."""
