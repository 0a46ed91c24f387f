"""Stands in for the native module that compiles with Samsung's SDK. Its "binary" is the graph as JSON."""


class EnnWrapper:
    def Init(self, options=None):
        pass

    def SetOptions(self, options):
        pass

    def IsNodeSupportedByBackend(self):
        return False

    def Compile(self, graph):
        return b"<enn>" + graph + b"</enn>"

    def Destroy(self):
        pass
