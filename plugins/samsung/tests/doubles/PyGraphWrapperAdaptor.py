"""Stands in for the native module that builds ENN's graph. It records what ExecuTorch's builders define."""

import json


class OpParamWrapper:
    def __init__(self, key):
        self.key = key

    def SetScalarValue(self, value):
        self.value = value

    SetVectorValue = SetStringValue = SetScalarValue


class PyEnnOpWrapper:
    def __init__(self, name, kind, inputs, outputs):
        self.fields = {"type": kind, "inputs": inputs, "outputs": outputs}

    def AddOpParam(self, parameter):
        self.fields[parameter.key] = parameter.value


class PyEnnTensorWrapper:
    def __init__(self, name, shape, dtype, layout):
        self.fields = {"shape": shape, "dtype": dtype}

    def AddQuantizeParam(self, dtype, scales, zero_points):
        self.fields["scales"] = len(scales)

    def AddData(self, data):
        self.fields["data"] = str(data.dtype)


class PyEnnGraphWrapper:
    def Init(self):
        self.tensors, self.operators = [], []

    def DefineTensor(self, tensor):
        self.tensors.append(tensor.fields)
        return len(self.tensors) - 1

    def DefineOpNode(self, operator):
        self.operators.append(operator.fields)

    def SetGraphInputTensors(self, indices):
        for index in indices:
            self.tensors[index]["is_input"] = True

    def SetGraphOutputTensors(self, indices):
        for index in indices:
            self.tensors[index]["is_output"] = True

    def FinishBuild(self):
        pass

    def Serialize(self):
        return json.dumps({"tensors": self.tensors, "operators": self.operators}, default=str).encode()
