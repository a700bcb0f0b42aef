package runner

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"sync"
	"time"
)

// console merges the output of programs by whole lines.
type console struct {
	mu    sync.Mutex
	out   io.Writer
	width int
	// outputs are those that are being copied. One may outlast its program, if that has started a daemon.
	outputs map[*output]bool
}

func newConsole(out io.Writer) *console { return &console{out: out, outputs: map[*output]bool{}} }

// fit widens the column of names.
func (c *console) fit(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.width = max(c.width, len(name))
}

// output is the pipe that a program writes to.
type output struct {
	name string
	pipe *os.File
	// unguarded is set if the program has no guard.
	unguarded bool
	// copied is closed when the copying has ended. If it was interrupted, rest is the line that had begun.
	copied chan struct{}
	rest   []byte
}

// piped is a child whose output goes to a console.
type piped struct {
	*child
	*output
}

func (c *console) start(in *instance) (*piped, error) {
	read, write, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer func() { _ = write.Close() }()
	cmd := in.command()
	cmd.Stdout, cmd.Stderr = write, write
	started, err := startChild(cmd, in.User, true)
	if err != nil {
		_ = read.Close()
		return nil, err
	}
	return &piped{started, c.follow(&output{name: in.Claim.Name, pipe: read, unguarded: started.guard == nil})}, nil
}

// follow copies an output in the background, beginning with its rest.
func (c *console) follow(o *output) *output {
	c.mu.Lock()
	defer c.mu.Unlock()
	o.copied, c.outputs[o] = make(chan struct{}), true
	go func() {
		defer close(o.copied)
		if interrupted := c.copy(o); !interrupted {
			c.mu.Lock()
			defer c.mu.Unlock()
			delete(c.outputs, o)
			_ = o.pipe.Close()
		}
	}()
	return o
}

// copy breaks up a line that is longer than its buffer. It goes on reading if
// the console fails, or the program would block.
func (c *console) copy(o *output) (interrupted bool) {
	lines := bufio.NewReaderSize(io.MultiReader(bytes.NewReader(o.rest), o.pipe), 64<<10)
	for {
		line, err := lines.ReadSlice('\n')
		if errors.Is(err, os.ErrDeadlineExceeded) {
			o.rest = line
			return true
		}
		if len(line) > 0 {
			c.mu.Lock()
			fmt.Fprintf(c.out, "%-*s | %s\n", c.width, o.name, bytes.TrimRight(line, "\r\n"))
			c.mu.Unlock()
		}
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return false
		}
	}
}

func (c *console) open() []*output {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.outputs))
}

// interrupt ends the copying, and returns the outputs that may have more.
func (c *console) interrupt() []*output {
	all := c.open()
	for _, o := range all {
		_ = o.pipe.SetReadDeadline(time.Now()) // it fails for one that has just ended
	}
	for _, o := range all {
		<-o.copied
	}
	return c.open()
}
