"""A load generator for any OpenAI-compatible server."""

from hotloop.client.loadgen.connection import Target
from hotloop.client.loadgen.driver import arrival_times, drive, send_requests
from hotloop.client.loadgen.summary import summarize
from hotloop.client.loadgen.timing import Timing

__all__ = ["Target", "Timing", "arrival_times", "drive", "send_requests", "summarize"]
