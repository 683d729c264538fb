"""Tarballs. Specification: https://pubs.opengroup.org/onlinepubs/9799919799/utilities/pax.html"""

CHECKSUM = slice(148, 156)


def looks_like_tar(head: bytes) -> bool:
    """The oldest dialect has no magic number, only a checksum."""
    if head[257:263] in (b"ustar\0", b"ustar "):
        return True
    stated = head[CHECKSUM].strip(b" \0")
    if len(head) < 512 or not stated or stated.strip(b"01234567"):
        return False
    return int(stated, 8) == sum(head[:512]) - sum(head[CHECKSUM]) + 8 * ord(" ")
