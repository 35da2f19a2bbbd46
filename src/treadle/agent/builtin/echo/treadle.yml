description: Says your words back, to show what a plugin can do.
model: echo
store: memory
plugins:
  - model.py:
      delay: 0.02
  - tool.py
  - persistence.py
  - chat.py
