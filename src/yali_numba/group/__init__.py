"""Who the ranks are, and how they exchange the few bytes that setting up needs."""
