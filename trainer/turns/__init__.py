"""Episodes of several turns: tools, simulated users, verl's agent loops, and the user's own agent."""
