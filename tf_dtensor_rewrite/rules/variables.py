"""Reads and dense updates of variables. A handle has the shape and layout of its variable."""

from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule

register_rule("ReadVariableOp", "...->...")
register_rule("AssignVariableOp AssignAddVariableOp AssignSubVariableOp", "...,...->")
register_rule("DisableCopyOnRead", "...->")
register_rule("VarIsInitializedOp", Rule("...->", reduction=None))


@rule("""
    ResourceApplyAdaMax ResourceApplyAdadelta ResourceApplyAdagrad ResourceApplyAdagradDA
    ResourceApplyAdagradV2 ResourceApplyAdam ResourceApplyAdamWithAmsgrad ResourceApplyAddSign
    ResourceApplyCenteredRMSProp ResourceApplyFtrl ResourceApplyFtrlV2 ResourceApplyGradientDescent
    ResourceApplyKerasMomentum ResourceApplyMomentum ResourceApplyPowerSign
    ResourceApplyProximalAdagrad ResourceApplyProximalGradientDescent ResourceApplyRMSProp""")
def optimizer_step(node: Node) -> str:
    return ",".join(["..."] * len(node.inputs)) + "->"
