"""Will this load on that GPU?"""
