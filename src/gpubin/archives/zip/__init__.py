"""Wheels and other zip files. Specification: https://pkware.cachefly.net/webdocs/casestudies/APPNOTE.TXT"""

LOCAL_MAGIC, END_MAGIC = b"PK\x03\x04", b"PK\x05\x06"
