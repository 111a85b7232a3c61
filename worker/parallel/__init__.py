"""One model on several ranks: process groups, and what is split among them."""
