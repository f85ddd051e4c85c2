from flip.mechanism import choose_mechanism

PAIRINGS = [
    choose_mechanism(accountant=accountant, sampler=sampler, adjacency=adjacency)
    for sampler, accountants in [("poisson", ["pld", "rdp"]), ("fixed", ["pld", "rdp", "fsrdp"])]
    for accountant in accountants
    for adjacency in ["add-remove", "replace-one"]
]
