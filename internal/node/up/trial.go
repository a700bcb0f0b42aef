package up

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"time"

	"github.com/berth/berth/internal/version"
)

// TrialFlag has berth up make the checks of its start, call [PassTrial] and exit.
// It is a flag so that a program which does not know it refuses, and starts nothing.
const TrialFlag = "handover-trial"

const trialWithin = 20 * time.Second

// trialAnswer is what a program says that could take over.
type trialAnswer struct {
	Version string `json:"version"`
	Format  int    `json:"handoverFormat"`
}

// PassTrial tells the berth up that has run this program that it could take over.
func PassTrial(out io.Writer) error {
	return json.NewEncoder(out).Encode(trialAnswer{version.String(), handoverFormat})
}

// try runs a program with the arguments that it is to have, and returns its version if it could take over.
func try(ctx context.Context, program string, args []string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, trialWithin)
	defer cancel()
	var out, complaint beginning
	cmd := exec.CommandContext(ctx, program, append(args[1:len(args):len(args)], "--"+TrialFlag)...)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &out, &complaint, time.Second
	err := cmd.Run()
	said, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimSpace(string(complaint)), "berth: "), "\nSee '")
	var answer trialAnswer
	switch {
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return "", fmt.Errorf("it did not answer within %s", trialWithin)
	case err != nil && strings.Contains(said, "unknown flag: --"+TrialFlag):
		return "", errors.New("it is too old to take over running workloads; to run it, restart berth up")
	case err != nil:
		return "", errors.New(cmp.Or(said, err.Error()))
	case json.NewDecoder(bytes.NewReader(out)).Decode(&answer) != nil || answer.Format == 0:
		return "", errors.New("it does not answer as Berth does")
	case answer.Format != handoverFormat:
		return "", fmt.Errorf("it is berth %s, which hands workloads over in another way; to run it, restart berth up", answer.Version)
	}
	return answer.Version, nil
}

// beginning keeps the first few kilobytes of what is written to it.
type beginning []byte

func (b *beginning) Write(p []byte) (int, error) {
	*b = append(*b, p[:min(len(p), 2<<10-len(*b))]...)
	return len(p), nil
}
