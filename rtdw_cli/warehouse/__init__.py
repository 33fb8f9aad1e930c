"""The warehouse folder. What is here serves loading/, sweeping/ and following/ alike.

Read `records`, `catalog` and `folder` for what is stored, then `era` and `views` for how SQL reads it.
"""
