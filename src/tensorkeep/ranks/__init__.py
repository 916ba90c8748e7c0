"""Agreement among ranks, through the rendezvous store."""
