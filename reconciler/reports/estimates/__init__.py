"""When will a waiting job start? The real planner is played forward on a copy of the cluster, to see."""
