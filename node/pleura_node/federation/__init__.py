"""A site's part in a federation: enrolment, the connection, and the boundary that every reply crosses."""
