"""How ranks agree on what to do next: sessions, agreements and meetings."""
