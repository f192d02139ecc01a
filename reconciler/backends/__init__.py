"""The back ends (local, agents and Kubernetes), which store the state and run the jobs, behind one protocol."""
