"""Which lines of the job hold its memory."""
