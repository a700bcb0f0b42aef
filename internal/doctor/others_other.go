//go:build !linux

package doctor

func findOthers() (others, error) { return others{}, nil }
