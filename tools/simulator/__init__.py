"""The random explorer: one seed decides a deployment, its requests, its faults and every delay."""
