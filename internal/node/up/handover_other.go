//go:build !linux

package up

import (
	"errors"
	"os"
)

func memoryFile() (*os.File, error) { return nil, errors.New("only Linux can hand workloads over") }
