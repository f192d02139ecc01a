"""What people do on the dashboard, in a browser. It is the same on every back end.

A check is a function of a `Site` and its page. All of a back end's checks share one running cluster, so each leaves
what the others need as it was, and may be run alone.
"""
