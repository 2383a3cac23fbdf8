omt: { size: 128 }
