"""Teams of agents: how they are declared, compiled, given resources, and called."""
