# Paper 1's m: how far Net0's tumour is grown before it is magnified, in mm. The paper chose 5.
omt.dilation: { grid: [5, 3, 7, 1, 9] }
