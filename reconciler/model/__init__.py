"""Values that every other layer shares. Nothing here touches a clock, disk or network."""
