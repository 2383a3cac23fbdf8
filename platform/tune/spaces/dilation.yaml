# Paper 1's m: how far Net0's tumour is grown before it is magnified, in mm. The paper chose 5.
# Its m is also the side of the blur, which stays as it is here. docs/sweeps.md shows how to move both.
omt.dilation: { grid: [5, 3, 7, 1, 9] }
