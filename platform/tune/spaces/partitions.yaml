# Paper 1's p: the steps of the homotopy. The paper chose 11. Each value has its own cubes, and so its own Net0.
omt.solver: { grid: [homotopy] }
omt.partitions: { grid: [11, 7, 15, 3] }
