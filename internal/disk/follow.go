package disk

import (
	"bytes"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"
)

// lookEvery is how often followed files are read at most.
const lookEvery = time.Second

// Follow reads files, and returns a function that gives what parse last made of
// them. That keeps the old value while they are missing, broken or half written.
func Follow[T any](log *slog.Logger, parse func(contents [][]byte) (T, error), paths ...string) (current func() T, err error) {
	seen, err := readAll(paths)
	if err != nil {
		return nil, err
	}
	value, err := parse(seen)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	looked := time.Now()
	return func() T {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(looked) < lookEvery {
			return value
		}
		looked = time.Now()
		contents, err := readAll(paths)
		if slices.EqualFunc(contents, seen, bytes.Equal) {
			return value
		}
		var next T
		if seen = contents; err == nil {
			next, err = parse(contents)
		}
		if err != nil {
			log.Warn("a file has changed and cannot be used; keeping what it held", "error", err)
			return value
		}
		log.Info("read a changed file", "file", paths[0])
		value = next
		return value
	}, nil
}

func readAll(paths []string) (contents [][]byte, err error) {
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		contents = append(contents, data)
	}
	return contents, nil
}
