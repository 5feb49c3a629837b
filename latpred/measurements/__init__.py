"""Measured times: their table, where they come from, and where they are kept.

schema.py        the one table that all of them share
readers/         users' files, by the tool that wrote them, over `tables/` and `profiler/`
audit/           which rows cannot be true
importing/       `latpred import`, and undoing it
store/           the user's own rows, and looking a query up in them
sources/         the public measurements that the bundled model learns from
"""
