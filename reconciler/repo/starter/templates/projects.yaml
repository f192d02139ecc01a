# yaml-language-server: $schema=.schemas/project.json
# One Project for each team.
apiVersion: reconciler/v1
kind: Project
metadata: {name: research}
spec:
  quota: 1  # guaranteed GPUs; it may borrow idle ones
  paths: [jobs/research/]  # its jobs are valid only here; CODEOWNERS says who approves them
  # members: [ana, ben]  # who may `reconciler run` in it through a server, by their tokens' names
