"""The Responses API, without state: each request is a chat turn in another form."""
