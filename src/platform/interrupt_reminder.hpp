#pragma once

namespace xdist
{
/// An interpreter only notes a signal, and acts on it between two instructions. If the signal comes just before a
/// blocking system call, or to another thread, that call would go on for ever.
///
/// `remind_of_interrupts` wraps the current SIGINT handler. After each interrupt the wrapper cuts the calling thread's
/// system calls short, at growing intervals, until `interrupt_taken`. Installing another handler removes the wrapper.
void remind_of_interrupts();
/// Starts the same reminders for any other signal. Any thread may call it.
void remind_of_signal();
void interrupt_taken();
} // namespace xdist
