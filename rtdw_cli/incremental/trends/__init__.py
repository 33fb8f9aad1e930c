"""Departures of an aggregate's measure from its baseline, group by group.

timeline   the buckets in the aggregate's zone, and which earlier ones each is compared with
series     the measure in those buckets, as matrices of buckets by groups
baseline   what was to be expected, and within what noise: a function of the past alone
detector   CUSUM on the differences: all that must be remembered between runs
reports    a start or an end as a row
running    once or following, perhaps from a cursor
"""
