"""Matrix products that make a pass over several tokens cost about as much as a pass over one."""
