//go:build !unix

package agent

import (
	"errors"
	"os"
)

func lockFile(*os.File) error { return errors.ErrUnsupported }

func heldByAnother(*os.File) bool { return false }
