"""The OpenAI-compatible server. `service` answers requests, and `web` puts it on a socket."""
