"""Who is served at our ports, and what anyone else can cost. `docs/guarantees.md` states what holds."""
