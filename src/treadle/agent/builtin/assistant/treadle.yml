description: Works in the current folder, and asks before it changes anything.
max_steps: 1000
plugins:
  - instructions.py
  - files:
      workspace: ${PWD}
      approval: true
  - shell:
      workspace: ${PWD}
      approval: true
  - todos
  - research.py
  - mcp_servers.py
