"""The third phase: turns a ShardingPlan into the one program that every device runs on its blocks.

p[-, -] +model = MatMul(x[-, model], w[model, -])         p = MatMul(x, w)
y[-, -] = reshard(p[-, -] +model)                   ->    y = AllReduce(p, model)
z[-, -] = Tanh(y[-, -])                                   z = Tanh(y)
"""
