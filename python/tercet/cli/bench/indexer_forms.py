GROUPS = {}


def cases():
    return ()
