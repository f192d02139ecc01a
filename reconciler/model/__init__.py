"""Values that every other room shares. Nothing here touches a clock, disk or network."""
