"""May this build be released?"""
