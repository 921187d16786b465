"""How ranks find each other: their addresses, the store and the rendezvous."""
