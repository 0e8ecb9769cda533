"""Who is served at our ports, and what anyone else can cost. `docs/security.md` states what holds."""
