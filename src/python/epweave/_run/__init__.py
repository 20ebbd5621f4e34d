"""`epweave run`: an unchanged script, with its mixture-of-experts models made parallel."""
